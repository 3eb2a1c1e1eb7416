# Features with no teacher and no labels, by momentum contrast. The model gets no head.
#   logitcache train -c moco --model resnet18 --data photos
# Measured on 6,000 CIFAR-10 images: see "Embeddings" in docs/results.md. Not measured on photos.
train:
  label_weight: 0
  extra_objectives: {moco: 1}
  scale: [0.2, 1.0]
  ratio: [0.75, 1.33]
  crop_pad: 0
  color_jitter: 0.4
  grayscale_prob: 0.2
  aa: null
  reprob: 0
  mix_prob: 0
