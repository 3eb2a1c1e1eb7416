# Pre-training on ImageNet-22k's targets, validated on ImageNet-1k. Follow it with `imagenet-22k-to-1k`.
#   torchrun ... -m logitcache save    -c imagenet-22k --teacher TEACHER_22K --data imagenet22k
#   torchrun ... -m logitcache distill -c imagenet-22k --student tiny_vit_21m_224 --val imagenet --output pretrained
# Result and run time: not measured. docs/results.md projects the cost.
save:
  augment: strong
  epochs: 32
  topk: 100
  classes: teacher
  mix_prob: 0
distill:
  pretrained: false
  label_weight: 0
  epochs: 90
  views_per_decode: 4  # leave it out if the cores keep up with the GPUs
  batch_size: 4096
  lr_base: 5e-4
  weight_decay: 0.01
  temperature: 1
  clip_grad: 5
  restrict_classes: true
