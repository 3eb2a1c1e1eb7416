# Fine-tunes the result of `imagenet-22k` on ImageNet-1k. Head rows carry over by WordNet id.
#   torchrun ... -m logitcache train -c imagenet-22k-to-1k --model pretrained/model --data imagenet
# Result and run time: not measured.
train:
  augment: strong
  fit_head: false
  epochs: 30
  batch_size: 1024
  lr_base: 2.5e-4
  layer_decay: 0.8
  weight_decay: 1e-8
  freeze_bn: true
  clip_grad: 5
  mix_prob: 0
