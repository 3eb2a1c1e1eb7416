# Logits, and the relations among the tokens of two transformers' last layers. The teacher has to run live.
#   logitcache distill -c relation --live --teacher hf-hub:google/vit-base-patch16-224 --student vit_tiny_patch16_224 \
#     --data photos
# Measured in a small run: see "Relations" in docs/results.md.
distill:
  extra_objectives: {relation: 1}
