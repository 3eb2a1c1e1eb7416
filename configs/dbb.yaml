# Train each k×k convolution as a diverse branch block. The export is the plain architecture, as fast as ever.
#   logitcache distill -c dbb --student resnet18
# Measured on 1,000 CIFAR-10 images: see "Student shapes" in docs/results.md.
transform: dbb
