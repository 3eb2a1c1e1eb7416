# One ResNet at four widths in one run. Each is exported as a plain timm model, the widest as OUTPUT/model.
#   logitcache distill -c sandwich --student resnet18
# Measured on 1,000 CIFAR-10 images: see "Student shapes" in docs/results.md.
transform: sandwich
