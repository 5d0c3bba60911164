# Writes reference.json. Run it in this folder, with smcfcs, survival, mitools and jsonlite.
library(smcfcs)
library(survival)
set.seed(1)
cohort <- read.csv("confounded.csv", na.strings = "", stringsAsFactors = TRUE)
kinds <- c(x = "norm", age = "norm", bmi = "norm", pressure = "norm", smoker = "logreg",
           diabetes = "logreg", school = "mlogit")
terms <- paste(names(kinds), collapse = " + ")
methods <- function(data) ifelse(names(data) %in% names(kinds)[colSums(is.na(data[names(kinds)])) > 0],
                                 kinds[names(data)], "")
pooled <- function(imputed, fit) {
  fits <- lapply(imputed$impDatasets, fit)
  rubin <- mitools::MIcombine(fits)
  list(coef = unname(coef(rubin)), se = unname(sqrt(diag(vcov(rubin)))),
       mcse = unname(apply(sapply(fits, coef), 1, sd) / sqrt(length(fits))),
       trace = apply(imputed$smCoefIter[, 1, ], 2, mean))
}

# Two thirds of the marker is missing, so its coefficient needs several iterations to settle.
formula <- paste("Surv(time, event) ~", terms)
whole <- cohort[names(cohort) != "sub"]
imputed <- smcfcs(whole, "coxph", formula, methods(whole), m = 25, numit = 30)
answer <- list(whole = pooled(imputed, function(d) coxph(as.formula(formula), d)))

# Prentice's estimator: a case outside the subcohort is at risk only at its own time.
sample <- subset(cohort, sub == 1 | event == 1)
sample$entry <- ifelse(sample$sub == 1, 0, sample$time - 1e-5)
formula <- paste("Surv(entry, time, event) ~", terms)
imputed <- smcfcs.casecohort(sample, formula, 0.25, "sub", methods(sample), m = 25, numit = 10)
answer$within <- pooled(imputed, function(d) {
  d$id <- seq_len(nrow(d))
  coxph(as.formula(formula), d, cluster = id)
})
jsonlite::write_json(answer, "reference.json", digits = 5)
