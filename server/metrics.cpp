#include "metrics.h"

#include <prometheus/text_serializer.h>

namespace packdot::server {

Metrics::Metrics()
    : responses_(prometheus::BuildCounter()
                     .Name("packdot_http_responses_total")
                     .Help("Responses, by path and status")
                     .Register(registry_)),
      first_token_(histogram("packdot_time_to_first_token_seconds", "With the wait in the queue")),
      later_token_(histogram("packdot_time_per_output_token_seconds", "The mean of each answer")) {}

prometheus::Histogram& Metrics::histogram(const std::string& name, const std::string& help) {
  const prometheus::Histogram::BucketBoundaries bounds = {
      0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 100};
  return prometheus::BuildHistogram().Name(name).Help(help).Register(registry_).Add({}, bounds);
}

void Metrics::count(std::string_view path, int status) {
  responses_.Add({{"path", std::string(path)}, {"status", std::to_string(status)}}).Increment();
}

void Metrics::time(const Response& finished) {
  if (!finished.tokens.empty()) first_token_.Observe(finished.prefill_seconds);
  if (finished.decode_steps > 0)
    later_token_.Observe(finished.decode_seconds / static_cast<double>(finished.decode_steps));
}

std::string Metrics::text(std::initializer_list<Reading> readings) const {
  std::vector<prometheus::MetricFamily> families = registry_.Collect();
  for (const auto& [name, help, value] : readings) {
    prometheus::ClientMetric metric;
    metric.counter.value = metric.gauge.value = value;
    using Type = prometheus::MetricType;
    families.push_back({"packdot_" + std::string(name),
                        help,
                        name.ends_with("_total") ? Type::Counter : Type::Gauge,
                        {metric}});
  }
  return prometheus::TextSerializer().Serialize(families);
}

}  // namespace packdot::server
