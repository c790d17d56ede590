"""The figures as Ray metrics."""

import pytest
from arenas import in_keeper
from support import eventually, run_program

import obswire as ow


def test_the_keeper_sets_a_gauge_for_each_number(channel):
    def record_gauges(hosted):
        from ray.util.metrics import Gauge

        hosted.recorded, set_gauge = {}, Gauge.set

        def set_and_record(gauge, value, tags):
            set_gauge(gauge, value, tags)
            hosted.recorded[gauge.info["name"], tags["channel"]] = value

        Gauge.set = set_and_record

    def recorded():
        return in_keeper(channel, lambda hosted: hosted.recorded)

    in_keeper(channel, record_gauges)
    with pytest.raises(ValueError, match="interval"):
        channel.export_metrics("rollouts", interval=0)
    channel.export_metrics("rollouts", interval=0.05)
    channel.send(1)
    eventually(lambda: recorded().get(("obswire_sent", "rollouts")) == 1)
    channel.receive().release()
    with pytest.raises(ow.Empty):
        channel.receive(timeout=0.05)
    eventually(lambda: recorded()["obswire_starved_seconds", "rollouts"] > 0.02)
    for number in range(100):
        channel.send(number)
    eventually(lambda: recorded()["obswire_bottleneck", "rollouts"] == 2)
    assert recorded()["obswire_seconds", "rollouts"] >= 0.5
    assert recorded()["obswire_capacity", "rollouts"] == channel.stats().capacity


@pytest.mark.own_ray
@pytest.mark.slow
def test_the_counters_reach_rays_prometheus_endpoint():
    pytest.importorskip("prometheus_client", reason="Ray exports metrics only with ray[default]")
    run_program("""
        import os, re, secrets, urllib.request
        token = secrets.token_hex(32)
        os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=token)
        import ray
        import obswire as ow
        from support import STORE_SIZE, eventually

        quick = {"_system_config": {"metrics_report_interval_ms": 500}}
        ray.init("local", object_store_memory=STORE_SIZE, include_dashboard=False, **quick)
        local = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        local.addheaders = [("Authorization", f"Bearer {token}")]

        def shows(pattern):
            try:
                url = f"http://127.0.0.1:{ray.nodes()[0]['MetricsExportPort']}"
                return re.search(pattern, local.open(url, timeout=10).read().decode())
            except OSError:
                return None

        with ow.Channel() as channel:
            channel.export_metrics("rollouts", interval=0.2)
            for number in range(3):
                channel.send(number)
            eventually(lambda: shows(r'ray_obswire_sent{.*channel="rollouts".*} 3'), within=90)
    """)
