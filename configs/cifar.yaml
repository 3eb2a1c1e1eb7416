# Images of about 32 px: a fine-tuned teacher at 64 px, and a narrow ResNet at 32 px.
#   logitcache train   -c cifar --model resnet18.a1_in1k --data cifar10 --output teacher
#   logitcache save    -c cifar --teacher teacher --data cifar10
#   logitcache distill -c cifar --student resnet10t
# Measured on 1,000 CIFAR-10 images, with fewer aids than the defaults add: the "k = C" row in docs/results.md.
# Not measured on all 50,000.
train:
  pretrained: true
  augment: strong
  img_size: 64
  epochs: 12
  batch_size: 32
  lr: 2e-3
  mix_prob: 0
save:
  augment: strong
  epochs: 96
  mix_prob: 1
distill:
  img_size: 32
  batch_size: 64
  val_every: 8
  model_kwargs: {channels: [32, 64, 96, 128], stem_width: 16, output_stride: 16}
