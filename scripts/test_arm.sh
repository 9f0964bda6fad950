#!/bin/sh
# Runs the CPU kernels' tests on their Arm builds, under qemu. Its arguments go to pytest.
# It needs Debian's g++-aarch64-linux-gnu and qemu-user, and micromamba for a Python that is built for Arm.
set -eu
root=build/arm
site=$root/site
cmake=.venvs/vllm/bin/cmake

if [ ! -e $root/python/bin/python3.11 ]; then
    micromamba create --yes --quiet --prefix "$PWD/$root/python" --platform linux-aarch64 --channel conda-forge python=3.11
fi
# The last torch whose Arm wheel comes without CUDA. Here it only computes the references.
.tools/bin/uv pip install --quiet --target $site --python-version 3.11 --python-platform aarch64-manylinux_2_28 \
    'torch==2.10.*' cffi hypothesis numpy psutil pytest pytest-timeout

$cmake -S packages/atom-core -B $root/kernels \
    -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++
$cmake --build $root/kernels --parallel "$(nproc)"
rm -rf $site/atom_core
cp -r packages/atom-core/src/atom_core $site
$cmake --install $root/kernels --prefix $site

PYTHONPATH=$site exec qemu-aarch64 -cpu max,sve=off,sme=off,pauth=off -L /usr/aarch64-linux-gnu $root/python/bin/python3.11 -m pytest \
    tests/core/test_*kernels.py tests/core/test_rounded_matmuls.py tests/core/test_moe.py tests/core/test_attention.py "$@"
