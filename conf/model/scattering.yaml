kind: scattering
gaussian: null
deskew: true
basis: strokes
components: 100
whitening: 0.25
