# ImageNet-1k on one node of GPUs: 48 stored views of each image, cycled for 300 epochs.
#   torchrun --nproc-per-node 8 -m logitcache save    -c imagenet-1k --teacher TEACHER --data imagenet
#   torchrun --nproc-per-node 8 -m logitcache distill -c imagenet-1k --student resnet50
# Result and run time: not measured. docs/results.md projects the cost.
save:
  augment: strong
  epochs: 48
  topk: 10
distill:
  pretrained: false
  label_weight: 0
  epochs: 300
  views_per_decode: 4  # leave it out if the cores keep up with the GPUs
  batch_size: 1024
  lr_base: 1e-3
  temperature: 1
  clip_grad: 5
  model_ema_decay: 0.9998
