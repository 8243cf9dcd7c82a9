// What the APIs of language and image models share: access, routes, pages and errors.
#pragma once

#include <string_view>
#include <vector>

#include "call.h"
#include "metrics.h"

namespace packdot::server {

class Routes : public Handler {
 public:
  std::optional<Output> screen(const HttpHead& head) final;
  std::unique_ptr<Responder> respond(const HttpHead& head, std::string_view body,
                                     std::function<void()> wake) final;
  Output refuse(const HttpHead& head, const Refusal& refusal) final;

 protected:
  /// `endpoints` take POST. `home` is the HTML of the path "/", if there is any.
  Routes(ApiOptions options, std::vector<std::string_view> endpoints, std::string_view home = {});

  /// For a request to one of the endpoints. Throwing refuses it.
  virtual std::unique_ptr<Responder> start(const HttpHead& head, std::string_view body,
                                           std::function<void()> wake) = 0;
  virtual bool healthy() const = 0;
  virtual std::string metrics_text() const = 0;
  /// What /v1/models says besides the name.
  virtual Value model_details() const { return Value::object(); }

  Metrics& metrics() const { return metrics_; }
  /// The name of the model or of the adapter that answers. Refuses one that is not served.
  std::string model_named(const std::optional<std::string>& name) const;
  /// Refuses what is no object, or names another model.
  Json parse_request(std::string_view body) const;
  /// Every response's first part goes through here.
  Output stamped(const HttpHead& head, Output output);

 private:
  Output page(const HttpHead& head) const;
  Value model(const std::string& name) const;

  ApiOptions options_;
  std::vector<std::string_view> endpoints_;
  std::string_view home_;
  mutable Metrics metrics_;
  int64_t started_ = seconds_now();
};

std::unique_ptr<Responder> ready(Output output);
/// For the exception that is being handled. `status` is that of an Error with none of its own.
Refusal current_refusal(int status);
Value error_of(const HttpHead& head, const Refusal& refusal);

}  // namespace packdot::server
