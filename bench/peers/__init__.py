"""Every transport that the benchmarks compare, obswire among them."""
