kind: timm
gaussian: null
name: resnet18.a1_in1k
image_size: 224
weights: null  # a safetensors file, instead of Hugging Face
pretrained: true
