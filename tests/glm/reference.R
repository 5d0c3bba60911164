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
working <- coxph(Surv(time, event) ~ predicted + advanced + age, d)
d[c("a", "b", "c")] <- resid(working, "dfbeta") * nrow(d)
d$expected <- d$event - resid(working)
d$control <- 1 - d$event
out$raked <- both(svycoxph(cox, rake(d, ~ control + control:(a + b + c + expected))))
out$raked_together <- both(svycoxph(cox, rake(d, ~ a + b + c + event + expected)))
working <- glm(event ~ predicted + advanced + age, binomial, d, control = tight)
d[c("a", "b", "c", "e")] <- model.matrix(working) * resid(working, "response")
out$raked_logistic <- both(svyglm(event ~ unfavorable + advanced + age, rake(d, ~ control + control:(a + b + c + e)),
                                  family = quasibinomial(), control = tight))
jsonlite::write_json(out, "reference.json", digits = 11, pretty = TRUE)
