# Sound files (WAV, FLAC, Ogg, MP3), or the sound of a cache of videos. It needs the `audio` extra.
#   logitcache train   -c audio --model resnet18.a1_in1k --pretrained --data sounds --output teacher
#   logitcache save    -c audio --teacher teacher --data sounds
#   logitcache distill -c audio --student resnet10t
# Measured on ESC-10: see docs/audio.md.
# From labels alone, mixup cost a small model 6 points there in 60 epochs, so `train` leaves it out.
modality: audio
train:
  mix_prob: 0
save:
  mix_prob: 1
