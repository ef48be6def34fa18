name: pac_bayes
