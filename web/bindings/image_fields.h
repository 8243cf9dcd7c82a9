// The options and the results of an ImagePipeline, as packdot.d.ts has them.
#pragma once

#include "messages.h"
#include "packdot/image_pipeline.h"

namespace packdot::web {

ImageOptions loading_options(const Json& request);
/// All but what needs the model: the images and the negative prompt.
DenoiseOptions denoise_options(const Json& request);
Edit edit_of(const Json& request);
Picture picture_of(const Json& image);
Latent latent_of(const Json& latent);

/// These point into their arguments, until they are sent.
Message message_of(const Picture& picture);
Message message_of(LatentGrid grid, std::span<const float> latent);
Message message_of(const Snapshot& snapshot);
Message message_of(const DenoiseReport& report);

}  // namespace packdot::web
