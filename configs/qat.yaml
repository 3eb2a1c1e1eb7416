# Train with every convolution and linear layer rounded to int8, for a student that loses too much in `export --int8`.
#   logitcache distill -c qat --student student --epochs 4 --set lr_base=2e-3 --output student-qat
#   logitcache export --model student-qat --int8 --output student.onnx
# Measured on CIFAR-10: see "int8" in docs/results.md.
transform: qat
