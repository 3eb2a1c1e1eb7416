# Teach a student to pick each view's stored embedding among others. Logits are used too where the teacher has any.
#   logitcache save    -c contrastive --teacher hf-hub:facebook/dinov2-small --data photos
#   logitcache distill -c contrastive --student resnet18
# Measured on 6,000 CIFAR-10 images: see "Embeddings" in docs/results.md.
save:
  embeddings: fp16
distill:
  extra_objectives: {contrastive: 1}
