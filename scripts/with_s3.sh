#!/usr/bin/env bash
# Runs a command with SeaweedFS's S3 server on loopback, and REGRAFT_TEST_S3 set to its endpoint.
set -euo pipefail
work=$(mktemp -d)
trap 'kill -9 $(jobs -p); wait 2>/dev/null; rm -rf "$work"' EXIT
read -r -a port < <(python3 -c '
import socket
held = [socket.create_server(("127.0.0.1", 0)) for _ in range(8)]
print(*(each.getsockname()[1] for each in held))')
cat >"$work/s3.json" <<'JSON'
{"identities": [{"name": "test", "actions": ["Admin", "Read", "Write", "List"],
  "credentials": [{"accessKey": "test-key", "secretKey": "test-secret"}]}]}
JSON
flags=(-dir="$work" -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.volumeSizeLimitMB=16 -volume.max=100
    -master.port="${port[0]}" -master.port.grpc="${port[1]}"
    -volume.port="${port[2]}" -volume.port.grpc="${port[3]}"
    -filer.port="${port[4]}" -filer.port.grpc="${port[5]}"
    -s3 -s3.port="${port[6]}" -s3.port.grpc="${port[7]}" -s3.config="$work/s3.json")
# Which of these a build has depends on its version.
help=$(weed server -h 2>&1 || true)
for off in master.telemetry=false s3.port.iceberg=0 s3.port.lance=0; do
    if grep -q -- "-${off%=*}\b" <<<"$help"; then flags+=("-$off"); fi
done
weed server "${flags[@]}" >"$work/log" 2>&1 &
for attempt in $(seq 121); do
    (exec 3<>"/dev/tcp/127.0.0.1/${port[6]}") 2>/dev/null && break
    [ "$attempt" -le 120 ] || { tail -n 20 "$work/log"; exit 1; }
    sleep 0.5
done
REGRAFT_TEST_S3="http://127.0.0.1:${port[6]}" "$@"
