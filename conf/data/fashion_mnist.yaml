kind: fashion_mnist
root: null  # $PACBAYES_DATA, else the user's cache folder
unlabelled_path: null
rows: null  # use only so many training rows or subjects
