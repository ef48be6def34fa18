kind: scattering
gaussian: null
deskew: true
basis: strokes
components: 100
whitening: 0.25
centres: null  # of a kernel head, for method=pick_to_learn
sharpness: null
ridge: null
