import asyncio
import gc
import warnings

from obswire._shm.background import report_while_running


def test_a_loop_reports_errors_but_not_the_tasks_that_its_end_leaves_pending(caplog):
    loop = asyncio.new_event_loop()
    loop.set_exception_handler(report_while_running)
    loop.call_soon(lambda: 1 / 0)
    loop.run_until_complete(asyncio.sleep(0))
    assert "ZeroDivisionError" in caplog.text

    gc.collect()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        loop.create_task(asyncio.sleep(0))  # noqa: RUF006
        loop.close()
        gc.collect()
    assert not caught and "destroyed" not in caplog.text
