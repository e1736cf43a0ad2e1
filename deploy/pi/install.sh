#!/bin/sh
# Installs the agent on 64-bit Raspberry Pi OS (Bookworm or later), as a service that starts at boot.
#
#   sudo deploy/pi/install.sh JOIN_FILE
set -eu

if [ $# -ne 1 ] || [ ! -f "$1" ] || [ "$(id -u)" -ne 0 ]; then
    echo "usage: sudo $0 JOIN_FILE" >&2
    exit 2
fi
deploy=$(cd "$(dirname "$0")/.." && pwd)
join=/etc/lowtide/device.join
overrides=/etc/systemd/system/lowtide-agent.service.d

if ! python3 -c 'import ensurepip' 2>/dev/null; then
    apt-get update
    apt-get install --yes python3-venv
fi
umask 022
sh "$deploy/install-agent.sh" /opt/lowtide
ln -sf /opt/lowtide/bin/lowtide /usr/local/bin/lowtide
suspend=$(/opt/lowtide/bin/python -P -c '
import pathlib, sys
from device_agent.config.join_file import read_join_file
from lowtide_core.exits import exit_statuses
with exit_statuses():
    print(read_join_file(pathlib.Path(sys.argv[1])).suspend)' "$1")

# The group video may read the power chip of a Pi 5.
id lowtide >/dev/null 2>&1 || useradd --system --user-group --groups video --home-dir /var/lib/lowtide lowtide
install -d /etc/lowtide "$overrides"
[ "$(realpath "$1")" = "$join" ] || install -m 600 "$1" "$join"
chown lowtide: "$join"
install -m 644 "$deploy/systemd/lowtide-agent.service" /etc/systemd/system/
if [ "$suspend" = never ]; then
    rm -f "$overrides/suspend.conf"
else
    install -m 644 "$deploy/systemd/suspend.conf" "$overrides/"
fi

systemctl daemon-reload
systemctl enable lowtide-agent
systemctl restart lowtide-agent
echo "The agent is running. Follow it with: journalctl --follow --unit lowtide-agent"
if [ "$suspend" = wakealarm ]; then
    echo "To draw little while off, set POWER_OFF_ON_HALT=1 and WAKE_ON_GPIO=0 with: rpi-eeprom-config --edit"
fi
