# For data whose labels depend on colour, on left and right, or on most of the frame (signs, text, lesions, defects).
#   logitcache train -c gentle --model resnet50.a1_in1k --data photos
# `save` then takes this recipe from the teacher. Result: not measured.
scale: [0.7, 1.0]
hflip: 0
aa: rand-m3-mstd0.5-inc1
aa_ops: [rotate, contrast, brightness, sharpness, shear_x, shear_y]
color_jitter: 0
reprob: 0
mixup: 0.2
cutmix: 0
