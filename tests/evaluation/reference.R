# Writes reference.json. Run from this folder: Rscript reference.R
suppressMessages({library(survival); library(pROC); library(riskRegression); library(survey)})
d <- read.csv("../../twophase/datasets/wilms.csv")
d$advanced <- as.integer(d$stage >= 3)
d$age <- round(d$age_months / 12, 4)
d$score <- (150 * d$unfavorable + 50 * d$advanced + d$age_months) / 100
d$other <- (120 * d$local_unfavorable + 25 * d$stage) / 100
d$entry <- pmin(d$id %% 7 * 40, d$time - 1)
risk <- function(score, t) 1 - exp(-0.04 * (t / 1000)^0.3 * exp(score))
times <- c(365, 1000, 1826)
pair <- function(estimate, se) unname(c(estimate, se))
index <- function(fit) pair(fit$concordance, sqrt(fit$var))
slope <- function(fit) pair(coef(fit), sqrt(vcov(fit)))
out <- list(
  harrell = index(concordance(Surv(time, event) ~ score, d, reverse = TRUE)),
  horizon = index(concordance(Surv(time, event) ~ score, d, reverse = TRUE, ymax = 365)),
  strata = index(concordance(Surv(time, event) ~ score + strata(study), d, reverse = TRUE)),
  entry = index(concordance(Surv(entry, time, event) ~ score, d, reverse = TRUE)),
  uno = index(concordance(Surv(time, event) ~ score, d, reverse = TRUE, timewt = "n/G2", ymax = 1826)),
  slope = slope(coxph(Surv(time, event) ~ score, d, robust = TRUE)),
  slope_entry = slope(coxph(Surv(entry, time, event) ~ score + strata(study), d, robust = TRUE, id = id))
)

risks <- list(a = sapply(times, risk, score = d$score), b = sapply(times, risk, score = d$other))
scored <- function(formula, censoring) {
  s <- Score(risks, formula, d, times = times, cens.model = censoring, summary = c("ibs", "ipa"), conservative = FALSE)
  brier <- s$Brier$score[model == "a"]
  auc <- s$AUC$score[model == "a"]
  gain <- s$AUC$contrasts
  list(brier = brier$Brier, brier_se = brier$se, ibs = brier$IBS, ipa = brier$IPA, auc = auc$AUC,
       auc_se = auc$se, auc_change = gain$delta.AUC, auc_change_se = gain$se)
}
out$km <- scored(Surv(time, event) ~ 1, "km")
out$cox <- scored(Surv(time, event) ~ study + age, "cox")
km <- summary(survfit(Surv(time, event) ~ 1, d, robust = TRUE, id = id), times = 1826)
out$observed <- pair(1 - km$surv, km$std.err)
km <- summary(survfit(Surv(entry, time, event) ~ 1, d, robust = TRUE, id = id), times = 1826)
out$observed_entry <- pair(1 - km$surv, km$std.err)

curve <- function(score) roc(d$event, score, direction = "<", levels = 0:1)
first <- curve(d$score)
second <- curve(d$other)
out$auc <- pair(auc(first), sqrt(var(first)))
out$tpr <- sapply(list(first, second), function(r) coords(r, 0.8, "specificity")$sensitivity)
out$delong_z <- unname(roc.test(second, first)$statistic)
binary <- Score(list(a = risks$a[, 3]), event ~ 1, d, null.model = FALSE)$Brier$score
out$binary_brier <- pair(binary$Brier, binary$se)
d$log_odds <- qlogis(risks$a[, 3])
d$cell <- interaction(d$event, d$local_unfavorable)
d$sampled <- d$event == 1 | d$subcohort == 1
design <- twophase(list(~1, ~1), strata = list(NULL, ~cell), subset = ~sampled, data = d, method = "approx")
last <- function(fit) pair(tail(coef(fit), 1), tail(SE(fit), 1))
out$design_slope <- last(svyglm(event ~ log_odds, design, family = quasibinomial))
out$design_intercept <- last(svyglm(event ~ offset(log_odds), design, family = quasibinomial))
out$design_age <- last(svymean(~age, design))
out$design_unfavorable <- last(svymean(~unfavorable, design))
out$versions <- sapply(c("survival", "pROC", "riskRegression", "survey"), function(p) format(packageVersion(p)), simplify = FALSE)
jsonlite::write_json(out, "reference.json", digits = 12, auto_unbox = TRUE, pretty = TRUE)
