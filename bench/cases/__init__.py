"""What is measured. Each module has a function `cases()`, and `harness.all_cases` collects them."""
