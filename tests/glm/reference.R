# Writes reference.json. Run from this folder: Rscript reference.R
library(survey)
library(survival)
d <- read.csv("../../twophase/datasets/wilms.csv")
d <- transform(d, advanced = as.integer(stage >= 3), age = round(age_months / 12, 4))
d$sampled <- d$event == 1 | d$subcohort == 1
d$cell <- interaction(d$local_unfavorable, d$event)
declare <- function(d, ...) twophase(list(~id, ~id), strata = list(NULL, ~cell), subset = ~sampled, data = d, ...)
both <- function(fit) list(params = unname(coef(fit)), bse = unname(sqrt(diag(vcov(fit)))))
tight <- glm.control(epsilon = 1e-14, maxit = 200)
design <- declare(d)
weighted <- function(outcome, family, ...) {
  formula <- as.formula(paste(outcome, "~ unfavorable + advanced + age"))
  both(do.call(svyglm, list(formula, design, family = family, control = tight, ...)))
}
out <- list(
  logistic = weighted("event", quasibinomial()),
  probit = weighted("event", quasibinomial("probit")),
  cloglog = weighted("event", quasibinomial("cloglog")),
  gaussian = weighted("log(time)", gaussian()),
  gamma = weighted("time", Gamma("log"))
)
out$poisson <- both(svyglm(event ~ unfavorable + advanced + age + offset(log(time)), design,
                           family = quasipoisson(), control = tight))

cox <- Surv(time, event) ~ unfavorable + advanced + age
# After calibration survey's two methods differ by up to 2%. The default is not used.
rake <- function(d, formula) {
  calibrate(declare(d, method = "approx"), formula, phase = 2, calfun = "raking", epsilon = 1e-12)
}
out$calibrated <- both(svycoxph(cox, rake(d, ~ local_unfavorable + advanced + age + event)))

# Those with a result are a smaller random sample of each cell.
failed <- transform(d, sampled = sampled & id %% ifelse(event == 1, 4, 20) != 0)
out$failed <- both(svycoxph(cox, declare(failed)))

# Raking on imputed influence, chained by hand.
marker <- svyglm(unfavorable ~ local_unfavorable + advanced + age + event, design,
                 family = quasibinomial(), control = tight)
d$predicted <- as.numeric(predict(marker, d, type = "response", se.fit = FALSE))
d$control <- 1 - d$event
d$weight <- 0
d$weight[d$sampled] <- weights(design)
on_influence <- function(working) {
  d[c("a", "b", "c")] <- resid(working, "dfbeta") * nrow(d)
  d$expected <- d$event - resid(working)
  d
}
cohort <- Surv(time, event) ~ predicted + advanced + age
# The textbook chain fits the cohort, and rakes everyone on its influence values.
out$raked_textbook <- both(svycoxph(cox, rake(on_influence(coxph(cohort, d)), ~ a + b + c)))

nearest <- function(params) {
  d$eta <- drop(cbind(1, d$unfavorable, d$advanced, d$age) %*% params)
  coef(lm(eta ~ predicted + advanced + age, d, weights = weight))
}
start <- nearest(c(0, coef(svycoxph(cox, design))))[-1]
e <- on_influence(coxph(cohort, d, init = start, iter.max = 0))
out$raked <- both(svycoxph(cox, rake(e, ~ control + control:(a + b + c + expected))))
out$raked_together <- both(svycoxph(cox, rake(e, ~ a + b + c + event + expected)))
x <- model.matrix(~ predicted + advanced + age, d)
d[c("a", "b", "c", "e")] <- x * drop(d$event - plogis(x %*% nearest(out$logistic$params)))
out$raked_logistic <- both(svyglm(event ~ unfavorable + advanced + age, rake(d, ~ control + control:(a + b + c + e)),
                                  family = quasibinomial(), control = tight))
jsonlite::write_json(out, "reference.json", digits = 11, pretty = TRUE)
