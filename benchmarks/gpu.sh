#!/usr/bin/env bash
# Compares sfod-lava with SpikingJelly's fastest variant on a GPU, within eight minutes. Arguments go to compare.py.
# BENCHMARK_PYTHON names an interpreter that already has the dependencies; then nothing is installed.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
python_command=${BENCHMARK_PYTHON:-python}
if [[ -z ${BENCHMARK_PYTHON:-} ]]; then
    source "$root/scripts/environment.sh"
    uv pip install --quiet --python "$environment/bin/python" --editable "$root[benchmark]"
fi
export PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH}
"$python_command" -c 'from sfod_lava.engines.gpu import get_gpu_device; get_gpu_device(allow_interpreter=False)'

# About two dozen processes share the cores while they compile.
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-2}
export TORCHINDUCTOR_COMPILE_THREADS=${TORCHINDUCTOR_COMPILE_THREADS:-4}
exec "$python_command" "$root/benchmarks/compare.py" \
    simulate:sfod-r:1 simulate:sfod-r:16 train:sfod-r:16 train:densenet121-16:64 \
    --device gpu --parallel --repeats 3 --timeout 390 "$@"
