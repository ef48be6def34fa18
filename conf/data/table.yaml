kind: table
path: null
test_path: null
test_fraction: null  # 0 where the bound rows can serve as test rows, else 0.2
unlabelled_path: null
label: null
classes: null
group: null  # a column that plainly names subjects, if any; or a column, or false
time: null  # a date that the rows are sorted by, if any; or a column, true or false
subgroups: []
drop: []
header: null
kinds: null
decimal: null
day_first: null
first_year: null
sheet: null
encoding: null
test_sheet: null
test_encoding: null
unlabelled_sheet: null
unlabelled_encoding: null
rows: null  # use only so many training rows or subjects
