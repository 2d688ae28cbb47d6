"""The installed product on a real kernel, with systemd, cgroup v2, slurmd, NVMe and NFS. Run them with `./dev vm`."""

import time

from tests.support.machine import codes

XID_79 = "NVRM: Xid (PCI:0000:53:00): 79, pid=0, name=<unknown>, GPU has fallen off the bus."


def submit(guest, options, script):
    return guest.run(f"sbatch --parsable {options} --wrap '{script}'", user="alice").strip()


def wait_until_it_has_ended(guest, job, state):
    guest.until(f"squeue -ht all -j {job} -o %T | grep -x {state}")


def test_a_healthy_job_and_then_a_real_oom_kill(guest):
    job = submit(guest, "--gres=gpu:2", "cat /proc/self/cgroup")
    wait_until_it_has_ended(guest, job, "COMPLETED")
    assert f"/job_{job}/" in guest.run(f"cat /home/alice/slurm-{job}.out")
    assert [(end["had-prolog"], len(end["gpus"]), end["cause"]) for end in guest.details("job-end")] == [
        (True, 2, None)
    ]
    assert guest.run("findmnt -no SIZE /run/slurm-hooks/spool").split() == ["1G"]
    assert [result for result in guest.json("doctor") if result["status"] != "pass"] == []
    assert guest.json("check", user="alice", exit_code=3)["verdict"] == "unknown"  # the kernel log needs root

    job = submit(guest, "--gres=gpu:1 --mem=60", 'srun python3 -c "bytearray(200 << 20)"')
    guest.until(f"squeue -ht all -j {job} -o %T | grep -x -e FAILED -e OUT_OF_MEMORY")
    assert "Memory cgroup out of memory" in guest.run("dmesg")
    assert guest.json(f"why {job}", user="alice")["cause"] == "host-memory"
    assert (guest.findings(), guest.errors(), guest.node()) == ([], [], {"IDLE"})


def test_an_xid_under_a_job_the_reboot_and_the_return(guest):
    job = submit(guest, "--gres=gpu:8", "touch started; until [ -e go ]; do sleep 1; done; exit 1")
    guest.until("test -e /home/alice/started")
    guest.run(f"echo '{XID_79}' >/dev/kmsg")
    assert guest.json("check")["verdict"] == "pass"  # only the kernel's own lines count

    guest.log_as_the_driver(XID_79)
    guest.periodic()
    assert {"DRAIN", "REBOOT_REQUESTED"} < guest.node()
    guest.run("touch /home/alice/go")
    guest.wait_for_the_reboot()
    guest.until("sinfo -ho %T | grep -x idle")

    assert (guest.actions(), guest.states()) == ([("reboot", "taken")], ["rebooting", "verifying", "in-service"])
    answer = guest.json(f"why {job}", user="alice")
    assert (answer["cause"], answer["nodes"]) == ("hardware", ["n1"])
    wait_until_it_has_ended(guest, submit(guest, "--gres=gpu:8", "true"), "COMPLETED")
    assert guest.errors() == []


def test_run_requeues_its_own_job_and_is_not_killed_before_it_has_changed_it(guest):
    error = "RuntimeError: CUDA error: uncorrectable ECC error encountered"
    guest.write("/home/alice/train.sh", f'[ -n "$SLURM_RESTART_COUNT" ] || {{ echo {error}; exit 1; }}')
    job = submit(guest, "--gres=gpu:8", "slurm-hooks run -- srun sh train.sh")
    guest.until(f"squeue -ht all -j {job} -O RestartCnt,State | grep '^1 ' | grep -v COMPLETING")
    assert f"_slurm_rpc_update_job: complete JobId={job} uid=1000" in guest.run("cat /var/log/slurm/slurmctld.log")

    # Under emulation the epilog can outlast `run`'s short delay. Slurm refuses this if the job has started.
    guest.run(f"scontrol update jobid={job} starttime=now || true")
    wait_until_it_has_ended(guest, job, "COMPLETED")
    assert "a hardware fault" in guest.run(f"cat /home/alice/slurm-{job}.out")


def test_a_gpu_that_is_still_missing_after_the_reboot(guest):
    guest.set_gpus(7)
    guest.run("sed -i /nvidia7/d /etc/tmpfiles.d/nvidia.conf")
    guest.start("SLURMD_NODENAME=n1 /opt/slurm-hooks/venv/bin/slurm-hooks-health-check")
    guest.wait_for_the_reboot()
    guest.until("systemctl is-failed slurmd")

    assert guest.actions() == [("reboot", "taken"), ("replace", "taken")]
    assert guest.node() - {"NOT_RESPONDING"} == {"IDLE", "DRAIN"}  # which ParallelCluster replaces
    assert [gpu["uuid"] for gpu in guest.json("ledger list")["condemned"]] == [guest.uuid(7)]
    assert [node["state"] for node in guest.json("status")["nodes"]] == ["replacing"]


def test_a_drive_that_dies_and_one_that_leaves_the_bus(guest):
    guest.run("slurm-hooks install --mode observe")
    for drive in (0, 1):
        device = guest.run(f"basename $(dirname $(grep -l drive{drive} /sys/class/nvme/*/serial))").strip()
        guest.run(f"mkdir /drive{drive} && mount /dev/{device}n1 /drive{drive}")

    guest.tell_qemu("drive_del storage0")
    guest.run("touch /drive0/a; sync; touch /drive0/b", exit_code=1)
    assert codes(guest.json("check", exit_code=1), "fail") == ["disk.filesystem_down"]
    guest.run("umount /drive0")
    guest.periodic()
    assert codes(guest.json("check"), "fail") == []

    guest.tell_qemu("device_del nvme1")
    guest.until("test $(ls /sys/class/nvme | wc -l) = 1")
    guest.periodic()
    guest.run("umount /drive1")
    assert codes(guest.json("check", exit_code=1), "fail") == ["disk.nvme_disabled"]


def test_an_nfs_server_that_goes_and_comes_back(guest):
    guest.write("/etc/exports", "/export 192.0.2.0/24(rw,no_root_squash,no_subtree_check,fsid=0)\n")
    guest.write("/etc/nfs.conf", "[nfsd]\ngrace-time=10\nlease-time=10\nthreads=2\n")
    guest.run("mkdir -p /export/3 /export/4 /nfs3 /nfs4 && systemctl start nfs-server")
    guest.run("mount -o vers=3,hard,nolock 192.0.2.3:/export/3 /nfs3 && mount -o vers=4.2,hard 192.0.2.4:/4 /nfs4")
    guest.run("touch /nfs4/after-the-grace-time")
    settings = 'required_mounts = ["/nfs3"]\nwritable_mounts = ["/nfs4"]\nledger.path = "/nfs3/ledger"\n'
    guest.write("/opt/slurm/etc/slurm-hooks.toml", settings + "thresholds.silent_mount_seconds = 20\n")
    guest.periodic()
    assert guest.findings() == []

    guest.run("nft 'add table ip t; add chain ip t c { type filter hook input priority 0; }'")
    guest.run("nft add rule ip t c tcp dport 2049 drop")
    for _ in range(4):
        guest.periodic()
        time.sleep(5)
    assert ("disk.no_answer", "warn") in guest.findings()
    assert (guest.actions(), guest.node()) == ([], {"IDLE"})

    # With no ledger there is no slot, so a lost GPU is only held.
    guest.log_as_the_driver(XID_79)
    guest.periodic()
    assert (guest.actions(), guest.node()) == ([("hold", "taken")], {"IDLE", "FAIL"})

    guest.run("nft flush ruleset && stat -f /nfs3 /nfs4")
    assert codes(guest.json("check", exit_code=1)) == ["xid.79"]
    guest.run("systemctl mask --runtime reboot.target")  # the server would go down with the node
    guest.periodic()
    assert guest.actions() == [("hold", "taken"), ("reboot", "taken")]
    assert [incident["finding"]["code"] for incident in guest.json("ledger list")["incidents"]] == ["xid.79"]


def test_a_panic_is_reported_at_one_boot(guest):
    guest.start("sync; echo c >/proc/sysrq-trigger")
    guest.wait_for_the_reboot()
    assert guest.findings() == [("host.crashed", "warn")]
    assert [incident["finding"]["code"] for incident in guest.json("ledger list")["incidents"]] == ["host.crashed"]

    guest.start("systemctl reboot")
    guest.wait_for_the_reboot()
    assert guest.run("find /var/lib/systemd/pstore -type f")
    assert (guest.findings(), guest.actions()) == ([("host.crashed", "warn")], [])
