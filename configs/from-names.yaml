# Photos with no labels, and a teacher made from class names or by `train -c probe`.
#   logitcache save    -c from-names --teacher hf-hub:google/siglip2-base-patch16-224 --class-names classes.yaml --data photos
#   logitcache distill -c from-names --student resnet18.a1_in1k
# Measured with --img-size 160 on 3,068 photos of clothes: 88.7% top-1, after 21 + 12 minutes on one core (docs/results.md).
# The learning rate suits a ResNet of timm's a1 recipe. For a transformer, start from --set lr_base=2e-4.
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
  batch_size: 32
  start_size: 96
  lr_base: 0.014
