#!/usr/bin/env bash
# Writes the Python stubs for protos/ into a folder (default: client/).
#
# Stubs from grpcio-tools 1.62 load on protobuf 4 to 7, and newer ones do not. That version cannot
# be installed beside TensorFlow, so it gets an environment of its own.
set -euo pipefail
cd "$(dirname "$0")/.."
out=${1:-client}
if [ ! -x .tools/protoc/bin/python ] || ! .tools/protoc/bin/python -c 'import grpc_tools'; then
    "${PYTHON:-python3}" -m venv .tools/protoc
    .tools/protoc/bin/pip install -q grpcio-tools==1.62.3 'grpcio<1.63' 'setuptools<80'
fi
mkdir -p "$out"
protoc() { .tools/protoc/bin/python -W ignore -m grpc_tools.protoc -I protos "$@"; }
protoc --python_out="$out" --pyi_out="$out" protos/regraft/v1/*.proto
protoc --grpc_python_out="$out" protos/regraft/v1/regraft.proto
