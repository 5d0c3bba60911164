# Writes reference.json and infert.csv. Run it from this folder.
# infert is R's copy of the study by Trichopoulos and others (1976, Br J Obstet Gynaecol 83, 645-650).
library(survival)
write.csv(infert[c("case", "spontaneous", "induced", "stratum", "pooled.stratum", "education")],
          "infert.csv", row.names = FALSE)
tight <- coxph.control(eps = 1e-12, toler.chol = 1e-13, iter.max = 50)
describe <- function(fit) list(params = unname(coef(fit)), bse = unname(sqrt(diag(vcov(fit)))), llf = fit$loglik[2])
exact <- function(sets) describe(clogit(case ~ spontaneous + induced + strata(sets), cbind(infert, sets), control = tight))
robust <- clogit(case ~ spontaneous + induced + strata(stratum), infert, cluster = stratum, method = "breslow", control = tight)

wilms <- with(nwtco, data.frame(id = seqno, time = edrel, event = rel, unfavorable = histol - 1,
                                advanced = as.integer(stage >= 3), age = round(age / 12, 4), study))
sets <- merge(read.csv("wilms_sets.csv"), wilms)
wilms$cause <- factor(wilms$event * (1 + wilms$id %% 2))
wilms$entry <- floor(wilms$time * (wilms$id %% 3) / 4)
wilms$weight <- 1 + wilms$id %% 4
times <- c(365, 1826)
km <- summary(survfit(Surv(entry, time, event) ~ unfavorable, wilms, weights = weight, id = id, robust = TRUE), times)
# summary()'s n.risk is taken at the next exit, by which more have entered, so count directly.
at_risk <- sapply(split(wilms, wilms$unfavorable), function(group)
  sapply(times, function(t) with(group, sum(weight[entry < t & t <= time]))))
aj <- summary(survfit(Surv(time, cause) ~ 1, wilms, weights = weight, id = id), times)
causes <- coxph(Surv(time, cause) ~ unfavorable + age, wilms, id = id, ties = "breslow", control = tight)
risk <- summary(survfit(causes, data.frame(unfavorable = 1, age = 3), stype = 2), times)

jsonlite::write_json(list(
  stratum = exact(infert$stratum), pooled.stratum = exact(infert$pooled.stratum),
  education = exact(infert$education), robust = describe(robust),
  wilms = describe(clogit(case ~ unfavorable + advanced + age + strata(set), sets, control = tight)),
  kaplan_meier = list(survival = km$surv, se = km$std.err, at_risk = as.vector(at_risk)),
  incidence = list(risk = aj$pstate[, 2], se = aj$std.err[, 2]),
  competing = as.vector(drop(risk$pstate)[, 2])
), "reference.json", digits = 12, auto_unbox = TRUE, pretty = TRUE)
