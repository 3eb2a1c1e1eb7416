# Photos with no labels, and a teacher made from class names or by `train -c probe`.
#   logitcache save    -c from-names --teacher hf-hub:google/siglip2-base-patch16-224 --class-names classes.yaml --data photos
#   logitcache distill -c from-names --student resnet18.a1_in1k
pretrained: true
scale: [0.5, 1.0]
aa: null
color_jitter: 0.2
reprob: 0
mixup: 0
cutmix: 0
save:
  epochs: 2
  embeddings: fp16
distill:
  epochs: 6
  start_size: 96
  lr_base: 0.014
