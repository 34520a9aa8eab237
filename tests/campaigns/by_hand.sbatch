#!/bin/bash
# The kind of script that people write for flwr 1.22. It knows nothing of Umbel.
#SBATCH --nodes=3
FLEET=$1 CONTROL=$2 APPIO=$3 DESK=$4
shift 4

flower-superlink --insecure --fleet-api-address "127.0.0.1:$FLEET" \
  --control-api-address "127.0.0.1:$CONTROL" --fleet-api-num-workers 8 &
until (echo >"/dev/tcp/127.0.0.1/$CONTROL") 2>/dev/null; do sleep 0.5; done

read -ra ports <<<"$APPIO"
partition=0
for host in $(scontrol show hostnames | tail -n +2); do
  srun --nodes=1 --ntasks=1 --nodelist="$host" flower-supernode --insecure \
    --superlink "127.0.0.1:$FLEET" --clientappio-api-address "127.0.0.1:${ports[$partition]}" \
    --node-config "partition-id=$partition num-partitions=2" &
  partition=$((partition + 1))
done
until [ -e "$DESK/nodes-are-up" ]; do sleep 0.5; done

for seed in "$@"; do
  flwr run . cluster --run-config "seed=$seed desk=\"$DESK\"" --stream
done
