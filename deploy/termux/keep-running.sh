#!/data/data/com.termux/files/usr/bin/sh
# shellcheck shell=sh
# Keeps the agent running under a wake lock, and starts it again whenever Android kills it.
folder=$HOME/.lowtide

termux-wake-lock
trap termux-wake-unlock EXIT
export LOWTIDE_WAKE_LOCK=1 # so that the ledger counts it
while :; do
    "$folder/bin/lowtide" agent "$folder/device.join" "$@" >>"$folder/agent.log" 2>&1
    case $? in
        0 | 130) exit 0 ;; # it was asked to stop
        1 | 2) sleep 300 ;; # revoked, refused or out of space: the log says which
        *) sleep 5 ;;
    esac
done
