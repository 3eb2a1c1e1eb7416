# Sound files (WAV, FLAC, Ogg, MP3), or the sound of a cache of videos. It needs the `audio` extra.
#   logitcache train   -c audio --model resnet18.a1_in1k --data sounds --output teacher
#   logitcache save    -c audio --teacher teacher --data sounds
#   logitcache distill -c audio --student mobilenetv3_small_100
# Measured on spoken words and ESC-10: see "Spoken words" and "Sound" in docs/results.md.
modality: audio
