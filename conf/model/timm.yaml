kind: timm
gaussian: null
name: resnet18.a1_in1k
preprocessing: declared  # as the model's own config says; or basic
image_size: null  # the model's own
crop: true  # if the model's own resizing does
weights: null  # a safetensors file, instead of Hugging Face
pretrained: true
