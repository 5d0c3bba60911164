# Writes weights.json: survey's analyses of a sample that is given by its weights alone.
# Run from the project's root: Rscript tests/designs/weights.R
suppressMessages(library(survey))
rows <- subset(read.csv("twophase/datasets/wilms.csv"), event == 1 | subcohort == 1)
rows$age <- round(rows$age_months / 12, 4)
rows$wt <- ifelse(rows$event == 1, 1, 5 + rows$stage / 2)
design <- svydesign(~1, weights = ~wt, data = rows)
independent <- svydesign(~1, probs = 1 / rows$wt, pps = poisson_sampling(1 / rows$wt), data = rows)
tight <- list(epsilon = 1e-14, maxit = 100)
cox <- svycoxph(Surv(time, event) ~ unfavorable + age, design)
logistic <- svyglm(event ~ unfavorable + age, design, family = quasibinomial, control = tight)
numbers <- list(
  cox = coef(cox), cox_se = sqrt(diag(vcov(cox))),
  logistic = coef(logistic), logistic_se = SE(logistic),
  phase_two_of_total_age = vcov(svytotal(~age, independent))
)
lines <- sapply(numbers, function(x) paste(sprintf("%.15g", as.numeric(x)), collapse = ", "))
body <- paste0('  "', names(numbers), '": [', lines, "]", collapse = ",\n")
writeLines(c("{", body, "}"), "tests/designs/weights.json")
