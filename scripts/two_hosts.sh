#!/usr/bin/env bash
# Pre-trains on two hosts in network namespaces, kills one worker, and checks that the run ends by
# itself with the weights of an unbroken run. Needs root and iproute2.
#
#     sudo scripts/two_hosts.sh [PYTHON]
set -euo pipefail
cd "$(dirname "$0")/.."
python=${1:-.venv/bin/python}
work=$(mktemp -d)
hosts=("bertie-$$-1" "bertie-$$-2")

clean_up() {
    for host in "${hosts[@]}"; do
        ip netns pids "$host" 2>/dev/null | xargs -r kill -9 || true
        ip netns delete "$host" 2>/dev/null || true
    done
    rm -rf "$work"
}
trap clean_up EXIT

fail() {
    tail -n 30 "$work"/*.log >&2
    echo "FAILED: $1" >&2
    exit 1
}

# launch NUMBER OUT: one host's launcher. The first also serves the rendezvous.
launch() {
    ip netns exec "${hosts[$1 - 1]}" env GLOO_SOCKET_IFNAME=wire OMP_NUM_THREADS=1 \
        TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 timeout -k 5 "${LIMIT:-300}" \
        "$python" -m torch.distributed.run --nnodes 2 --nproc-per-node 1 \
        --max-restarts 3 --rdzv-backend c10d --rdzv-endpoint 10.77.0.1:29400 --rdzv-id "$2" \
        --rdzv-conf "is_host=$(($1 == 1))" --local-addr "10.77.0.$1" \
        -m bertie pretrain "$work/corpus" --out "$work/$2" --size tiny --sentence-loss none \
        --max-length 32 --batch-size 8 --max-steps 200 --save-every 20 >"$work/$2-$1.log" 2>&1
}

for host in "${hosts[@]}"; do ip netns add "$host"; done
ip link add wire netns "${hosts[0]}" type veth peer name wire netns "${hosts[1]}"
for number in 1 2; do
    ip -n "${hosts[number - 1]}" address add "10.77.0.$number/24" dev wire
    ip -n "${hosts[number - 1]}" link set wire up
    ip -n "${hosts[number - 1]}" link set lo up
done

"$python" -m bertie vocab examples/support-train.csv --out "$work/vocab" --vocab-size 500
"$python" -m bertie prepare examples/support-train.csv --out "$work/corpus" --vocab "$work/vocab"

for run in unbroken broken; do
    launch 1 $run &
    first=$!
    launch 2 $run &
    second=$!
    if [ $run = broken ]; then
        until [ -e "$work/broken/checkpoint/state.safetensors" ]; do
            kill -0 $second || fail "no checkpoint was written"
            sleep 0.05
        done
        for process in $(ip netns pids "${hosts[1]}"); do
            if grep -qz ^LOCAL_RANK= "/proc/$process/environ"; then kill -9 "$process"; fi
        done
    fi
    wait $first && wait $second || fail "the $run run did not end well"
done

grep -h "Resuming after step" "$work"/broken-*.log || fail "the run never resumed"
cmp "$work/unbroken/model.safetensors" "$work/broken/model.safetensors" || fail "the weights differ"
echo "Both hosts finished after a worker was killed, with the unbroken run's weights."
