# Store the teacher's embeddings, and teach a student to match them. Logits are used too where the teacher has any.
#   logitcache save    -c embeddings --teacher hf-hub:facebook/dinov2-small --data photos
#   logitcache distill -c embeddings --student resnet18
# Measured on 6,000 CIFAR-10 images: see "Embeddings" in docs/results.md.
save:
  embeddings: fp16
distill:
  extra_objectives: {embeddings: 1}
