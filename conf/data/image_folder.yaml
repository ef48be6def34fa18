kind: image_folder
path: null
test_path: null
test_fraction: 0.2
unlabelled_path: null
size: null  # model.image_size if there is one, else 32
channels: 3
group: null  # sub-folders, as in class/subject/image, if there are many; or folder, or false
rows: null  # use only so many training rows or subjects
