#!/bin/sh
# ParallelCluster OnNodeConfigured action for compute nodes: install slurm-hooks on the node's own disk.
#
#   on-node-configured.sh PACKAGE [observe|enforce|shared] [more options of `slurm-hooks install`]
#
# PACKAGE is a wheel's s3:// URL, or anything that pip takes: a path, or a git+https:// URL.
# `shared` leaves the mode to /opt/slurm/etc/slurm-hooks.toml, one switch for the whole cluster.
# It always exits 0, since ParallelCluster shuts down a node whose action fails.
root=${SLURM_HOOKS_ROOT:-}
venv=$root/opt/slurm-hooks/venv

# RHEL 8's own Python is too old, and Ubuntu's may lack venv. Every ParallelCluster image bundles one.
make_venv() {
    for python in "$root"/opt/parallelcluster/pyenv/versions/3.*/bin/python3 python3; do
        "$python" -c 'import sys; sys.exit(sys.version_info < (3, 9))' 2>/dev/null && "$python" -m venv "$venv" && return
    done
    echo "no Python 3.9 or later with venv"
    return 1
}

install_hooks() {
    package=${1:?give the package as the first argument}
    mode=${2:-observe}
    shift $(($# < 2 ? $# : 2))
    [ "$mode" = shared ] || set -- --mode "$mode" "$@"
    umask 022
    [ -x "$venv/bin/pip" ] || make_venv || return
    case $package in s3://*)
        timeout 120 aws s3 cp "$package" "$venv/" || return
        package=$venv/${package##*/}
        ;;
    esac
    timeout 600 "$venv/bin/pip" install --quiet "$package" || return
    ln -sf "$venv/bin/slurm-hooks" "$root/usr/local/bin/"
    timeout 180 "$venv/bin/slurm-hooks" install "$@"
}

(install_hooks "$@") || echo "slurm-hooks was NOT installed; this node runs jobs unchecked" >&2
exit 0
