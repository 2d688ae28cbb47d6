import subprocess
import urllib.request

import pytest

from tests.support import needs
from tests.support.machine import REPOSITORY
from tests.support.servers import free_port, serving

pytestmark = pytest.mark.slow


def test_node_exporter_serves_the_textfile(node):
    folder = node.root / "var/metrics"
    folder.mkdir(parents=True)
    node.configure('textfile_dir = "/var/metrics"')
    node.set(3, remapped_rows="0 9 0 1")
    node.prolog(job=987654)
    text = (folder / "slurm_hooks.prom").read_text()
    subprocess.run([needs.program("promtool", "prometheus"), "check", "metrics"], input=text, text=True, check=True)

    port = free_port()
    flags = [f"--web.listen-address=127.0.0.1:{port}", "--collector.disable-defaults", "--collector.textfile"]
    with serving(
        [needs.program("prometheus-node-exporter"), *flags, f"--collector.textfile.directory={folder}"], port
    ) as url:
        served = urllib.request.urlopen(url + "/metrics").read().decode()
    assert "node_textfile_scrape_error 0" in served
    assert 'slurm_hooks_verdict{verdict="fail"} 1' in served
    assert 'slurm_hooks_findings{code="gpu.remap_failed",gpu="3",remedy="replace",status="fail"} 1' in served
    assert f'slurm_hooks_gpu_energy_joules_total{{gpu="0",uuid="{node.uuid(0)}"}} 5000' in served
    assert '"987654"' not in text


def test_the_alert_rules_fire(tmp_path):
    (tmp_path / "rules.yml").write_text((REPOSITORY / "deploy/prometheus-alerts.yml").read_text())
    (tmp_path / "test.yml").write_text(
        """
rule_files: [rules.yml]
evaluation_interval: 1m
tests:
  - interval: 1m
    input_series:
      - {series: 'slurm_hooks_findings{instance="a",status="fail",code="xid.79"}', values: 1x70}
      - {series: 'slurm_hooks_findings{instance="a",status="warn",code="xid.63"}', values: 1x70}
      - {series: 'slurm_hooks_verdict{instance="a",verdict="unknown"}', values: 1x70}
      - {series: 'slurm_hooks_config_broken{instance="a"}', values: 1x70}
      - {series: 'slurm_hooks_last_run_timestamp_seconds{instance="a",hook="prolog"}', values: 0x70}
      - {series: 'slurm_hooks_last_run_timestamp_seconds{instance="b",hook="prolog"}', values: 0x70}
      - {series: 'slurm_hooks_last_run_timestamp_seconds{instance="b",hook="health-check"}', values: 0+60x70}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertstate="firing"})
        eval_time: 65m
        exp_samples: [{labels: '{instance="a"}', value: 5}]
"""
    )
    result = subprocess.run(
        [needs.program("promtool", "prometheus"), "test", "rules", tmp_path / "test.yml"], capture_output=True
    )

    assert result.returncode == 0, result
