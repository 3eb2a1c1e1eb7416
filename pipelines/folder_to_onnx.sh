#!/usr/bin/env bash
# From a folder of class folders to an ONNX student. Run it again to resume.
#   pipelines/folder_to_onnx.sh PHOTOS [TEACHER_BACKBONE] [STUDENT] [OPTIONS FOR EVERY STAGE...]
set -euo pipefail
data=$1 backbone=${2:-resnet50.a1_in1k} student=${3:-resnet18.a1_in1k}
options=(-c small-folder "${@:4}")

logitcache train "${options[@]}" --model "$backbone" --data "$data" --output runs/teacher
logitcache save "${options[@]}" --teacher runs/teacher --data "$data"
logitcache check
logitcache distill "${options[@]}" --student "$student" --output runs/student
logitcache export --model runs/student --output student.onnx
logitcache eval --model student.onnx --data "$data" --val-fraction 0.15
