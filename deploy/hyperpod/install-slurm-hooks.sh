#!/bin/sh
# HyperPod lifecycle script: call it from on_create.sh on every worker, after /fsx is mounted.
#
#   install-slurm-hooks.sh PACKAGE [observe|enforce] [LEDGER_FOLDER]
#
# PACKAGE is anything that pip takes. A wheel stored beside the lifecycle scripts is on the node already.
# It always exits 0, since HyperPod fails a node whose lifecycle script fails.
root=${SLURM_HOOKS_ROOT:-}
venv=$root/opt/slurm-hooks/venv
config=$root/etc/slurm-hooks.toml

install_hooks() {
    package=${1:?give the package as the first argument}
    ledger=${3:-/fsx/slurm-hooks}
    umask 022
    python3 -c 'import ensurepip' 2>/dev/null || timeout 300 apt-get install -y python3-venv
    [ -x "$venv/bin/pip" ] || python3 -m venv "$venv" || return
    timeout 600 "$venv/bin/pip" install --quiet "$package" || return
    # /opt/slurm is not shared here, so the ledger needs a place that is.
    if [ -d "${ledger%/*}" ] && ! grep -qs ledger "$config"; then
        mkdir -p "$ledger" && printf '\n[ledger]\npath = "%s"\n' "$ledger" >>"$config"
    fi
    ln -sf "$venv/bin/slurm-hooks" "$root/usr/local/bin/"
    timeout 180 "$venv/bin/slurm-hooks" install --mode "${2:-observe}"
}

(install_hooks "$@") || echo "slurm-hooks was NOT installed; this node runs jobs unchecked" >&2
exit 0
