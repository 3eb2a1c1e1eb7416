#!/usr/bin/env bash
# Run this on every node, in a folder that they share. A failed rank restarts the job, which resumes.
#   pipelines/multi_node.sh FIRST_NODE NODES GPUS_PER_NODE TEACHER DATA STUDENT
set -euo pipefail
launch=(torchrun --rdzv-backend c10d --rdzv-endpoint "$1:29400" --nnodes "$2" --nproc-per-node "$3" --max-restarts 3)

"${launch[@]}" --rdzv-id save -m logitcache save -c imagenet-1k --teacher "$4" --data "$5"
"${launch[@]}" --rdzv-id distill -m logitcache distill -c imagenet-1k --student "$6"
