#pragma once

#include <string_view>

namespace packdot::calibration {

/// Shows which matrices matter where the user gives no text. It has a little of several kinds.
inline constexpr std::string_view kSampleText =
    R"text(The ferry left at half past six, before the fog had lifted. Marta stood at the rail with her
father's letters in her coat and counted the buoys as they passed. "You won't find the house," the deckhand told her. "The road
washed out two winters ago, and nobody has paid to mend it." She said that she would walk.

Photosynthesis turns light into chemical energy. In the chloroplast, water is split and oxygen is released, while carbon dioxide
is fixed into sugar by the enzyme rubisco. The rate rises with temperature until about 35 degrees Celsius, and then falls sharply.

Question: A tank holds 240 litres and drains at 15 litres a minute. How long until it is a quarter full?
Answer: A quarter of 240 is 60, so 180 litres must drain. That takes 180 / 15 = 12 minutes.

def merge(left, right):
    """Join two sorted lists into one."""
    result = []
    while left and right:
        result.append(left.pop(0) if left[0] <= right[0] else right.pop(0))
    return result + left + right

The council voted on Tuesday to raise parking fees in the town centre, despite objections from shop owners, who said that trade
had not recovered since the bridge closed. Officials expect the change to bring in 1.2 million a year from April.

Der Zug nach Hamburg hat heute zwanzig Minuten Verspätung. Nous vous prions de bien vouloir nous excuser. La próxima salida será
a las ocho de la mañana. 明天的天气会比今天暖和一些，但是下午可能有雨。

To make the soup, soften two onions in butter, add a pound of peeled potatoes and a litre of stock, and simmer for twenty minutes.
Blend until smooth, season with salt and pepper, and serve hot.

{"name": "get_weather", "arguments": {"city": "Lisbon", "unit": "celsius"}}
SELECT customer_id, SUM(total) FROM orders WHERE year = 2024 GROUP BY customer_id ORDER BY 2 DESC;

The Roman Empire was divided for the last time in 395. The western half fell within a century, but the eastern half, ruled from
Constantinople, lasted until 1453. Historians still disagree about why the two fared so differently.

Could you explain why my program crashes when the list is empty? Certainly. The first line reads an element before it checks the
length, so add a test at the top and return early.
)text";

}  // namespace packdot::calibration
