kind: hf
gaussian: null  # the head
name: null  # on the hub, or a folder
revision: null
tune: head  # or lora, all
rank: 8
width: null  # of a hidden layer before the head
dropout: 0
preprocessing: declared  # as the model's own files say; or basic
prompt: null  # put before each text: the model's default prompt, if it has one
image_size: null  # the model's own
crop: true  # if the model's own resizing does
centres: null  # of a kernel head, for method=pick_to_learn
sharpness: null
ridge: null
