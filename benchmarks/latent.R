# The R peers of latent.py: Rscript latent.R PEER FAMILY DIRECTORY.
# It reads the columns in DIRECTORY, and then fits once for each line of its input, printing estimates and errors.
arguments <- commandArgs(trailingOnly = TRUE)
peer <- arguments[1]
family <- arguments[2]
suppressPackageStartupMessages(library(peer, character.only = TRUE))

paths <- list.files(arguments[3], full.names = TRUE)
data <- as.data.frame(setNames(lapply(paths, function(path) readBin(path, "double", file.size(path) / 8)), basename(paths)))
groups <- grep("^group", names(data), value = TRUE)
data[groups] <- lapply(data[groups], function(codes) factor(as.integer(codes)))
regressors <- paste("y ~ 0 +", paste(grep("^x", names(data), value = TRUE), collapse = " + "))
mixed_formula <- as.formula(paste(regressors, "+", paste0("(1 | ", groups, ")", collapse = " + ")))
absorbed_formula <- as.formula(paste(regressors, "|", paste(groups, collapse = " + ")))

fit_coefficients <- function() {
  switch(peer,
    glmmTMB = coef(summary(glmmTMB(mixed_formula, data, family = family)))$cond,
    lme4 = coef(summary(glmer(mixed_formula, data, family = family))),
    fixest = coeftable(feglm(
      absorbed_formula, data, family = family, cluster = ~group0, ssc = ssc(K.adj = FALSE), notes = FALSE,
      nthreads = 0
    ))
  )
}

input <- file("stdin", "r")
cat("ready\n")
while (length(readLines(input, 1))) {
  cat(sprintf("%.17g", as.matrix(fit_coefficients())[, 1:2]), "\n")
}
