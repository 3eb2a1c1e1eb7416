# Photos with no labels, and a teacher made from class names or by `train -c probe`.
#   logitcache save    -c from-names --teacher hf-hub:google/siglip2-base-patch16-224 --class-names classes.yaml --data photos
#   logitcache distill -c from-names --student mobilenetv3_small_100
# The defaults do the same on small data. This insists on the embeddings, which `save --from` needs, and on published weights.
# Measured without it: see "The default student" in docs/results.md.
pretrained: true
save:
  embeddings: fp16
