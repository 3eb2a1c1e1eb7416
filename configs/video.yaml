# Video files (MP4, MOV, WebM, Matroska). It needs the `video` extra.
#   logitcache save    -c video --teacher hf-hub:google/siglip2-base-patch16-224 --class-names a,b,c --data videos
#   logitcache distill -c video --student resnet10t
# Decoding costs the most, so each decode serves four epochs.
# Speed: see "Clips" in docs/results.md. Accuracy: not measured.
modality: video
views_per_decode: 4
