"""The figures as Ray metrics."""

import pytest
from support import run_program

pytest.importorskip("prometheus_client", reason="Ray exports metrics only with ray[default]")


@pytest.mark.own_ray
@pytest.mark.slow
def test_the_counters_reach_rays_prometheus_endpoint():
    run_program("""
        import re, urllib.request
        import pytest, ray
        import obswire as ow
        from support import STORE_SIZE, eventually

        config = {"metrics_report_interval_ms": 500}
        ray.init("local", object_store_memory=STORE_SIZE, include_dashboard=False, _system_config=config)
        local = urllib.request.build_opener(urllib.request.ProxyHandler({}))

        def shows(pattern):
            try:
                url = f"http://127.0.0.1:{ray.nodes()[0]['MetricsExportPort']}"
                return re.search(pattern, local.open(url, timeout=10).read().decode())
            except OSError:
                return None

        with ow.Channel() as channel:
            with pytest.raises(ValueError, match="interval"):
                channel.export_metrics("rollouts", interval=0)
            channel.export_metrics("rollouts", interval=0.2)
            for number in range(3):
                channel.send(number)
            eventually(lambda: shows(r'ray_obswire_sent{.*channel="rollouts".*} 3'), within=90)
    """)
